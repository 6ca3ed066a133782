from eval.config import enable_huge_pages

# A command does this at start-up. A benchmark creates tensors before any engine does, which is too late.
enable_huge_pages()
