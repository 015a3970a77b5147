"""The HTTP server behind `boostr serve`: OpenAI's and Anthropic's APIs over one `Engine`.

`guard` admits a request, and one `Translation` for each API turns it into the engine's options.
`service` runs it, and the same translation writes the answer. `app` joins these to the routes.
"""
