# SPDX-License-Identifier: GPL-2.0
"""The `tandem` command. Documentation/user/tandem.rst is its manual page."""
