"""The `convcalc` program."""

import gc


def main() -> None:
    # Nearly all that a run makes lives to its end, so frequent collections only cost time,
    # from the first import to the last sweep at exit.
    gc.set_threshold(200_000, 50, 50)
    from convcalc.cli import run

    try:
        run()
    finally:
        gc.freeze()


if __name__ == "__main__":
    main()
