"""Tables, charts, terminal text and the HTML report."""
