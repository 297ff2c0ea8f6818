"""What a call runs: machine code, profiles, and compiling without a GPU."""
