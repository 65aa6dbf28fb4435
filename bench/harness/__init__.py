"""The parts of compare.py, llama_speed.py and report.py."""
