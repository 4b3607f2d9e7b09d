"""Other products' files. Each compiles to native steps that keep the lines of the user's own file."""
