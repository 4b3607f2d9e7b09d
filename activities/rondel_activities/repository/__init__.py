"""Work in a private copy of a repository: preparing the copy, confining commands, and committing."""
