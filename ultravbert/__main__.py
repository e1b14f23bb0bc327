"""``python -m ultravbert``, which is how ``torchrun -m`` and ``accelerate launch -m`` start it."""

from ultravbert.cli import main

if __name__ == "__main__":
    main()
