"""Head folders: the flat and speculators layouts, and what each engine makes of them."""
