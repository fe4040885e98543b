// Package progress shows how many items of a job are done: as a bar on a
// terminal, and as an occasional line anywhere else.
package progress

import (
	"fmt"
	"io"
	"os"
	"time"

	"github.com/vbauerster/mpb/v8"
	"github.com/vbauerster/mpb/v8/decor"
	"golang.org/x/term"
)

// lineInterval is the least time between two plain lines, but for the last.
const lineInterval = 2 * time.Second

// Bar is the progress of one job. One goroutine at a time may use it.
type Bar struct {
	w           io.Writer
	noun        string
	done, total int
	lastLine    time.Time

	screen *mpb.Progress // nil unless w is a terminal
	bar    *mpb.Bar
}

// Start shows on w a job of total items, which noun names in the plural.
func Start(w io.Writer, noun string, total int) *Bar {
	b := &Bar{w: w, noun: noun, total: total}
	if IsTerminal(w) {
		b.screen = mpb.New(mpb.WithOutput(w), mpb.WithWidth(40))
		b.bar = b.screen.AddBar(int64(total), mpb.BarRemoveOnComplete(),
			mpb.PrependDecorators(decor.CountersNoUnit("%d/%d "+noun)),
			mpb.AppendDecorators(decor.Elapsed(decor.ET_STYLE_GO)))
	}
	return b
}

// Increment counts one more item as done.
func (b *Bar) Increment() {
	b.done++
	switch {
	case b.bar != nil:
		b.bar.Increment()
	case b.done == b.total || time.Since(b.lastLine) >= lineInterval:
		b.lastLine = time.Now()
		_, _ = fmt.Fprintf(b.w, "%d/%d %s done\n", b.done, b.total, b.noun) // Progress is a courtesy.
	}
}

// Above returns a writer of whole lines to w that the bar does not overwrite.
func (b *Bar) Above(w io.Writer) io.Writer {
	if b.screen != nil && IsTerminal(w) {
		return b.screen
	}
	return w
}

// Stop removes the bar, after the lines written above it have appeared.
func (b *Bar) Stop() {
	if b.screen != nil {
		b.bar.Abort(true)
		b.screen.Wait()
	}
}

// IsTerminal reports whether a stream is a terminal.
func IsTerminal(stream any) bool {
	file, ok := stream.(*os.File)
	return ok && term.IsTerminal(int(file.Fd()))
}
