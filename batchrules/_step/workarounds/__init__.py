"""What gets model code past vmap's refusals."""
