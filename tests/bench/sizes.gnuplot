# SPDX-License-Identifier: GPL-2.0
set terminal svg size 720,440 font "sans,13" background "white"
set output "sizes.svg"
set logscale x 2
set logscale y 10
set xrange [32:131072]
set xtics 64, 4
set format "%.0f"
set grid
set key top left
set xlabel "bytes a message, streamed"
set ylabel "instructions per message, both ends"
plot for [column=2:*] "sizes.dat" using 1:column with linespoints linewidth 2 title columnheader
