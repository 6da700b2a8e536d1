"""Regular languages over Unicode characters: sets, graphs, and regexes turned into them."""
