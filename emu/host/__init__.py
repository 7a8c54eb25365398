"""The machine that we run on: compiling, threads, memory and files. It knows nothing of number formats."""
