"""The functions that Rondel supplies: commands and file tools."""
