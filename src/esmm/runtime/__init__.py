"""Services that every layer uses: output files, scratch space, threads and progress reports."""
