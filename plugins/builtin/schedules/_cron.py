"""Cron expressions, in a time zone. All times are milliseconds since 1970."""

import re
from datetime import datetime
from functools import cache
from zoneinfo import ZoneInfo, available_timezones

from olane import ErrorCode, OlaneError
from olane.kit import did_you_mean, now_ms

_FORM = "Give five fields: minute, hour, day of month, month and day of week, as in '0 9 * * MON'."
_NICKNAMES = {
    "@hourly": "0 * * * *",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@weekly": "0 0 * * 0",
    "@monthly": "0 0 1 * *",
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
}
_RANGE_TO_SUNDAY = re.compile(r"\b(MON|TUE|WED|THU|FRI|SAT|[1-6])-(SUN|0)\b")


def next_time(expression: str, timezone: str, after: int) -> int | None:
    from cronsim import CronSim

    start = datetime.fromtimestamp(after // 1000, ZoneInfo(timezone))
    matches = CronSim(" ".join(_fields(expression)), start)
    times = (round(each.timestamp() * 1000) for each in matches)
    # In an hour that repeats, it can begin with a time from that hour's first pass.
    return next((time for time in times if time > after), None)


def check(expression: str, timezone: str) -> None:
    from cronsim import CronSimError

    if problem := _problem_with_zone(timezone) or _problem_with_form(expression):
        raise OlaneError(problem, ErrorCode.INVALID_PARAMETERS)
    try:
        if next_time(expression, timezone, now_ms()) is not None:
            return
        problem = "never comes: no date matches it."
    except (CronSimError, ValueError) as error:
        if _is_valid_in_a_long_month(expression):
            problem = "never comes: none of its months has that day."
        elif "-" in expression and _is_valid_in_a_long_month(expression.replace("-", ",")):
            problem = f"is not valid. {error}: a range must go upwards. Write 22-2 as 22-23,0-2."
        else:
            problem = f"is not valid. {error}. {_FORM}"
    raise OlaneError(f"cron {expression!r:.100} {problem}", ErrorCode.INVALID_PARAMETERS)


def _fields(expression: str) -> list[str]:
    """As cronsim takes them. It has no nicknames, and to it Sunday's name is always day 0."""
    fields = _NICKNAMES.get(expression.strip().lower(), expression).upper().split()
    if fields:
        fields[-1] = _RANGE_TO_SUNDAY.sub(r"\1-7", fields[-1])
    return fields


def _problem_with_form(expression: object) -> str | None:
    # With a sixth field, cronsim would drop its rules for daylight saving.
    if isinstance(expression, str) and len(_fields(expression)) == 5:
        return None
    if isinstance(expression, str) and expression.startswith("@"):
        return f"cron {expression!r:.100} is not valid. Use one of {', '.join(_NICKNAMES)}."
    return f"cron {expression!r:.100} is not valid. {_FORM}"


def _is_valid_in_a_long_month(expression: str) -> bool:
    from cronsim import CronSim, CronSimError

    minute, hour, day, month, weekday = _fields(expression)
    try:
        CronSim(f"{minute} {hour} {day} JAN,{month} {weekday}", datetime.min)
    except (CronSimError, ValueError):
        return False
    return True


def _problem_with_zone(timezone: object) -> str | None:
    if isinstance(timezone, str) and timezone in _zones():
        return None
    wrong = str(timezone)
    of_that_city = [zone for zone in _zones() if zone.lower().endswith(f"/{wrong.lower()}")]
    near = f" Did you mean {min(of_that_city)}?" if of_that_city else did_you_mean(wrong, _zones())
    return f"No time zone {timezone!r:.100}.{near or ' Give an IANA name, such as Europe/Berlin.'}"


@cache
def _zones() -> frozenset[str]:
    # `localtime` would be another zone on each host.
    return frozenset(available_timezones() - {"localtime"})
