"""What the lessons are made of: predictions, pictures, checked exercises and progress."""

from tcwork.course import predict, show
from tcwork.course.checking import check

__all__ = ["check", "predict", "show"]
