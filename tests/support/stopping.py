"""Ends a training early, as Ctrl-C would."""


class Stopped(Exception):
    pass


def stop_after(step):
    def progress(stage, done, total, figures):
        if stage == "Training" and done >= step:
            raise Stopped

    return progress
