"""A clip table in a form that a test can write out."""


def events_of(table):
    return [
        (table.filenames[clip], onset, offset, table.classes[label])
        for clip, onset, offset, label in zip(*table.events, strict=True)
    ]
