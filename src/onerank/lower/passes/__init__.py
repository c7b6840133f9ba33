"""The passes. Each is a function from graph to graph, and `order` lists them."""
