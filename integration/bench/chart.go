package main

import (
	"bytes"
	"fmt"
	"slices"

	"github.com/flotilla-kv/flotilla/integration/cluster"
)

// headlines are the rows that the chart shows, in its order.
var headlines = []struct {
	load    string
	measure measure
	label   string
}{
	{"put", rate, "Puts a second"},
	{"put", cpuPerOp, "Server CPU per put"},
	{"get", rate, "Linearizable gets a second"},
	{"cas", rate, "Compare-and-swaps a second"},
	{"put-one", median, "One client's put latency"},
	{"watch", cpuPerOp, "Server CPU per watch event"},
	{"list", elapsed, "Listing 200,000 keys"},
	{"restart", elapsed, "Restart time"},
	{"restart", memory, "Memory after a restart"},
	{"failover", pause, "Pause when the leader dies"},
}

// chart draws a bar for each headline among rows. One beyond fullScale is cut
// short and fades out, so that the others stay legible.
func chart(rows []row) []byte {
	const (
		width, top, pitch = 720, 56, 26
		left, unit        = 220, 42.0
		fullScale         = 6
	)
	var bars bytes.Buffer
	y := top
	for _, h := range headlines {
		i := slices.IndexFunc(rows, func(r row) bool { return r.Load == h.load && r.Measure == h.measure.name && len(r.Ratios) > 0 })
		if i < 0 {
			continue
		}
		r, fill := rows[i], "#2b7bba"
		ratio := middle(r.Ratios)
		if ratio > fullScale {
			fill = "url(#beyond)"
		}
		length := unit * min(ratio, fullScale)
		fmt.Fprintf(&bars, `<text x="%d" y="%d" text-anchor="end">%s</text>`, left-10, y+14, h.label)
		fmt.Fprintf(&bars, `<rect x="%d" y="%d" width="%.0f" height="18" fill="%s"/>`, left, y, length, fill)
		fmt.Fprintf(&bars, `<text x="%.0f" y="%d"><tspan font-weight="bold">%.1fx</tspan><tspan dx="8" fill="#666">%s against %s</tspan></text>`+"\n",
			left+max(length, unit)+8, y+14, ratio, r.figure(cluster.Flotilla), r.figure(cluster.Etcd))
		y += pitch
	}
	return fmt.Appendf(nil, `<svg xmlns="http://www.w3.org/2000/svg" width="%[1]d" height="%[2]d" viewBox="0 0 %[1]d %[2]d" font-family="sans-serif" font-size="13" fill="#222">
<linearGradient id="beyond"><stop offset=".8" stop-color="#2b7bba"/><stop offset="1" stop-color="#fff"/></linearGradient>
<rect width="100%%" height="100%%" fill="#fff"/>
<text x="16" y="24" font-size="15" font-weight="bold">Flotilla against etcd, three nodes each (longer is better)</text>
%[3]s<path d="M%.0[4]f %[5]dV%[6]d" stroke="#222" stroke-dasharray="3"/>
<text x="%.0[4]f" y="%[5]d" dy="-4" text-anchor="middle">etcd</text>
</svg>
`, width, y+12, bars.Bytes(), left+unit, top-6, y)
}
