"""The kernel description, its files, the op library, its evaluator and seeded inputs."""
