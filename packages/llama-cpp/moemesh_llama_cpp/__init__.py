"""A portable build of llama.cpp. Its programs are in `bin`, and their licences in `licenses`."""
