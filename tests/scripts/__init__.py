"""Programs as users write them, which the tests launch. Each saves what its ranks saw in the working folder."""
