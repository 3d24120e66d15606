# SPDX-License-Identifier: GPL-2.0
# One panel for each word of `kernels`, all with the same axes.
set terminal svg size 720,(400 * words(kernels)) font "sans,13" background "white" noenhanced
set output "sizes.svg"
set logscale x 2
set logscale y 10
set xrange [32:131072]
set yrange [300:1000000]
set xtics 64, 4
set format "%.0f"
set grid
set key top left
set xlabel "bytes per message, streamed"
set ylabel "instructions per message, both ends"
set multiplot layout words(kernels),1
do for [kernel in kernels] {
	set title (kernel eq "stock" ? "Debian's kernel" : "A plain kernel with SMC")
	plot for [column=2:*] "sizes-".kernel.".dat" using 1:column with linespoints linewidth 2 title columnheader
}
unset multiplot
