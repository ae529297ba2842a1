"""What a test has logged itself."""


def own_records(caplog):
    """Leaves out what earlier tests' locks and garbage report later, in the background."""
    return [
        record
        for record in caplog.records
        if record.name != "asyncio" and "expired without a release" not in str(record.msg)
    ]
