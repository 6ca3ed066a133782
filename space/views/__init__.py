"""Stateless views that render the query parameters and the results as HTML, independently of Gradio."""
