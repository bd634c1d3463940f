"""Masked diffusion. ``bound`` states the objective and its estimators, so start reading there."""
