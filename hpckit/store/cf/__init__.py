"""What stored numbers mean, by netCDF's CF conventions. Staging, the renderer and the wave model all decode here."""

from hpckit.store.cf.lengths import in_metres, in_metres_per_second
from hpckit.store.cf.packing import PACKING, SCALING, VALIDITY, array_attributes, decode, is_scaled, unpack
from hpckit.store.cf.times import Clock, clock_of, convert_times, decode_dates, is_time, same_calendar

__all__ = [
    "PACKING",
    "SCALING",
    "VALIDITY",
    "Clock",
    "array_attributes",
    "clock_of",
    "convert_times",
    "decode",
    "decode_dates",
    "in_metres",
    "in_metres_per_second",
    "is_scaled",
    "is_time",
    "same_calendar",
    "unpack",
]
