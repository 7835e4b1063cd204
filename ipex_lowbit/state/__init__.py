"""The memory that a sequence carries from one step to the next."""
