"""Tables, from a file as someone saved it to rows of numbers."""
