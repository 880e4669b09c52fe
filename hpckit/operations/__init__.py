"""What keeps work going with nobody there: schedules, reports, metrics and the doctor."""
