# SPDX-License-Identifier: GPL-2.0
"""The `tandem` command. Documentation/tandem.rst is its manual page."""
