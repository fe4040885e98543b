package bench

import (
	"cmp"
	"fmt"
	"strings"
	"text/tabwriter"
)

// Report is the outcome of a [Plan]. Whatever needs the machine's limits is zero
// if the plan had no probe.
type Report struct {
	Model        string `json:"model"`
	Platform     string `json:"platform"`
	Device       string `json:"device"`
	Simulated    bool   `json:"simulated"`
	DType        string `json:"dtype"`
	Quantization string `json:"quantization,omitzero"`
	Threads      int    `json:"threads,omitzero"`
	Rounds       int    `json:"rounds"`

	Bandwidth Summary  `json:"read_gb_per_second,omitzero"`
	Peak      Summary  `json:"peak_gflops,omitzero"`
	Cost      Cost     `json:"cost,omitzero"`
	Results   []Result `json:"results"`
}

// Result holds a workload's [Rates], and the shares of the limits that they use.
type Result struct {
	Workload
	Prefill     Summary `json:"prefill_tokens_per_second"`
	Decode      Summary `json:"decode_tokens_per_second"`
	OfPeak      Summary `json:"prefill_percent_of_peak,omitzero"`
	OfBandwidth Summary `json:"decode_percent_of_bandwidth,omitzero"`
}

// String lays the report out for a terminal.
func (r Report) String() string {
	lines := []string{fmt.Sprintf("%s in %s on %s: %s", r.Model, cmp.Or(r.Quantization, r.DType), r.Platform, r.Device)}
	if r.Simulated {
		lines = append(lines, "The device is simulated: these figures are not the hardware's.")
	}
	lines = append(lines, fmt.Sprintf("Median (range) of %d rounds.", r.Rounds))
	heading := "Streams\tIn\tOut\tPrefill tokens/s\tDecode tokens/s"
	probed := r.Bandwidth != Summary{}
	if probed {
		lines = append(lines, fmt.Sprintf("Limits of %d threads: read bandwidth %v GB/s, float32 FMA peak %v GFLOP/s.", r.Threads, r.Bandwidth, r.Peak))
		heading += "\tPrefill % of peak\tDecode % of bandwidth"
	}
	lines = append(lines, "", heading)
	for _, result := range r.Results {
		row := fmt.Sprintf("%d\t%d\t%d\t%v\t%v", result.Streams, result.InputLen, result.OutputLen, result.Prefill, result.Decode)
		if probed {
			ofBandwidth := "unknown"
			if result.OfBandwidth != (Summary{}) {
				ofBandwidth = result.OfBandwidth.String()
			}
			row += fmt.Sprintf("\t%v\t%s", result.OfPeak, ofBandwidth)
		}
		lines = append(lines, row)
	}

	var text strings.Builder
	table := tabwriter.NewWriter(&text, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, strings.Join(lines, "\n")) // A Builder takes every write.
	_ = table.Flush()
	return text.String()
}
