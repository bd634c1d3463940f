"""A loss over all of a window's rows at once: joining their features, and sending each row its gradient."""
