"""Imported first by the fork server, which then dies with its owner, and its workers with it."""

import os

from .tether import die_with

die_with(os.getppid())
