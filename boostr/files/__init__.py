"""Folders and hub repositories, tokenizers, and safe writes."""
