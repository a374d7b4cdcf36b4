"""Times as resources write them, and cron schedules. All are in UTC."""

from datetime import UTC, datetime

from cronsim import CronSim, CronSimError

from stoker.api.errors import BadInput

_MACROS = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}


def stamp(time: datetime, timespec: str = "seconds") -> str:
    return time.astimezone(UTC).isoformat(timespec=timespec).replace("+00:00", "Z")


def next_time(schedule: str, after: datetime) -> datetime:
    # Kubernetes' CronJob takes '?' for '*'.
    fields = _MACROS.get(schedule, schedule).replace("?", "*")
    try:
        return next(CronSim(fields, after.astimezone(UTC)))
    except CronSimError as error:
        raise BadInput(f"schedule: {schedule!r} has a {str(error).lower()}: write it like '0 2 * * *'") from None
    except StopIteration:
        raise BadInput(f"schedule: {schedule!r} never comes") from None
