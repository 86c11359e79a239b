"""The lessons' figures: pure functions that return plotly figures."""
