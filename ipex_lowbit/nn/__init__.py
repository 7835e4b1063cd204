"""The modules and forwards that take the place of stock ones."""
