"""Everything that joins the package to transformers."""
