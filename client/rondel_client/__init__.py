"""Starting, reading and controlling runs. Reading needs the store alone, and imports no Temporal."""
