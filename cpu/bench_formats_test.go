package cpu

import (
	"cmp"
	"fmt"
	"runtime"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/belay-engine/belay/plugin"
	"github.com/belay-engine/belay/plugin/device"
)

func threadSeconds(b *testing.B) float64 {
	var now unix.Timespec
	require.NoError(b, unix.ClockGettime(unix.CLOCK_THREAD_CPUTIME_ID, &now))
	return float64(now.Nano()) / 1e9
}

// timedFormat is some layers of one shape and format, on a device of one thread.
type timedFormat struct {
	name   string
	dev    *dev
	layers []device.Linear
}

// newTimedFormats makes more weights of each format than a cache holds. The first is bfloat16.
func newTimedFormats(b *testing.B, outputs, inputs int) (formats []timedFormat) {
	add := func(name, quantization string, part device.LinearPart) {
		f := timedFormat{name: name, dev: openAs(b, fastest(), plugin.BFloat16, 1, quantization)}
		for range ceilDiv(12<<20, outputs*inputs) {
			f.layers = append(f.layers, newLinear(b, f.dev, false, part))
		}
		formats = append(formats, f)
	}
	floats := device.LinearPart{Weight: device.NewArray(plugin.BFloat16, inputs, random(1, outputs*inputs))}
	for _, quantization := range weightForms() {
		add(cmp.Or(quantization, "default"), quantization, floats)
	}
	for _, f := range []form{{4, 32, true}, {5, 32, false}, {6, 16, false}, {8, 32, false}} {
		add(fmt.Sprint("q", f.bits), "", f.random(1, outputs, inputs))
	}
	return formats
}

// BenchmarkFormats multiplies by each format in turn, by the thread's own clock. It reports
// bfloat16's rate, and the median of each other format's rate over that.
func BenchmarkFormats(b *testing.B) {
	for _, shape := range [][2]int{{smolMLP, smolHidden}, {3072, 4096}, {1024, 12288}} {
		outputs, inputs := shape[0], shape[1]
		b.Run(fmt.Sprint("inputs", inputs), func(b *testing.B) {
			formats := newTimedFormats(b, outputs, inputs)
			for _, rows := range []int{1, 2, 4, 16, 96} {
				b.Run(fmt.Sprint("rows", rows), func(b *testing.B) {
					compareFormats(b, formats, []device.Tensor{blank(rows, outputs)}, tensor(inputs, random(2, rows*inputs)...))
				})
			}
		})
	}
}

func compareFormats(b *testing.B, formats []timedFormat, out []device.Tensor, x device.Tensor) {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	figures := make([][]float64, len(formats))
	for b.Loop() {
		var base float64
		for i, f := range formats {
			start := threadSeconds(b)
			for _, l := range f.layers {
				f.dev.Linear(out, x, l)
			}
			rate := float64(len(f.layers)*x.Len()*out[0].Cols) / (threadSeconds(b) - start) / 1e9
			figures[i], base = append(figures[i], rate/cmp.Or(base, 1)), cmp.Or(base, rate)
		}
	}
	b.ReportMetric(0, "ns/op")
	b.ReportMetric(median(figures[0]), "GMAC/s")
	for i, f := range formats[1:] {
		b.ReportMetric(median(figures[i+1]), f.name)
	}
}
