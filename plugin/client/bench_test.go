package client_test

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/client"
)

// BenchmarkStep measures a decode step's round trip to a worker that does nothing.
func BenchmarkStep(b *testing.B) {
	for _, revision := range client.Revisions() {
		for _, requests := range []int{1, 64} {
			b.Run(fmt.Sprintf("revision=%d/requests=%d", revision, requests), func(b *testing.B) {
				c := ready(b, revision)
				step := &plugin.Step{Cached: slices.Repeat(decode(0).Cached, requests)}
				for i := range step.Cached {
					step.Cached[i].ID = plugin.RequestID(i)
				}
				var trips []time.Duration
				b.ReportAllocs()
				for b.Loop() {
					step.ID++
					began := time.Now()
					if _, err := run(b, c, step, nil); err != nil {
						b.Fatal(err)
					}
					trips = append(trips, time.Since(began))
				}
				slices.Sort(trips)
				b.ReportMetric(float64(trips[len(trips)/2].Microseconds()), "median-µs")
				b.ReportMetric(float64(trips[len(trips)*99/100].Microseconds()), "p99-µs")
			})
		}
	}
}

// BenchmarkStart measures a plugin's start, one call and its shutdown.
func BenchmarkStart(b *testing.B) {
	for b.Loop() {
		c := start(b, options("plugin"))
		_, err := c.Describe(b.Context())
		require.NoError(b, err)
		require.NoError(b, c.Close())
	}
}
