"""The work that Rondel does around the user's steps in an `optimize`: copies, commits and scores."""
