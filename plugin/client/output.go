package client

import (
	"bytes"
	"context"
	"encoding/json"
	"fmt"
	"log/slog"
	"maps"
	"slices"
	"strings"
	"sync"
	"syscall"
)

const (
	// tailBytes holds the Go runtime's dump of every goroutine after a crash in C.
	tailBytes = 64 << 10
	// maxLineBytes is where a line is cut short.
	maxLineBytes = 8 << 10
)

// ExitError is what a call returns when the plugin's process has ended.
type ExitError struct {
	// Path is the plugin's executable.
	Path string
	// Code is the exit status, or -1 after a signal.
	Code int
	// Signal is the signal that ended the process, or 0.
	Signal syscall.Signal
	// Stderr is the end of what the plugin printed.
	Stderr string
}

// Error returns one line, which ends with the most telling line of Stderr.
func (e *ExitError) Error() string { return e.describe("") }

func (e *ExitError) describe(when string) string {
	how := fmt.Sprintf("exited%s with status %d", when, e.Code)
	if e.Signal != 0 {
		how = fmt.Sprintf("was ended%s by signal %d (%v)", when, int(e.Signal), e.Signal)
	}
	return fmt.Sprintf("plugin %s %s%s", e.Path, how, lastWords(e.Stderr))
}

// lastWords returns ": " and the line that opens a Go crash report, or else the
// last line, or nothing if there is none. A record at Info tells of no failure, and is passed over.
func lastWords(stderr string) string {
	words := ""
	for line := range strings.Lines(stderr) {
		line = strings.TrimSpace(line)
		if level, _, _ := parseRecord(line); line == "" || level == slog.LevelInfo {
			continue
		}
		words = fmt.Sprintf(": %.300s", line)
		for _, opening := range []string{"panic: ", "fatal error: ", "SIGSEGV: ", "SIGABRT: ", "SIGBUS: ", "SIGILL: ", "SIGFPE: "} {
			if strings.HasPrefix(line, opening) {
				return words
			}
		}
	}
	return words
}

// output logs what a plugin prints, and keeps the end of it.
type output struct {
	logger *slog.Logger

	mu   sync.Mutex
	tail []byte
}

func (o *output) add(line string) {
	if line == "" {
		return
	}
	o.mu.Lock()
	o.tail = append(append(o.tail, line...), '\n')
	if excess := len(o.tail) - tailBytes; excess > 0 {
		_, o.tail, _ = bytes.Cut(o.tail[excess-1:], []byte("\n"))
	}
	o.mu.Unlock()

	level, message, attrs := parseRecord(line)
	o.logger.LogAttrs(context.Background(), level, message, attrs...)
}

func (o *output) String() string {
	o.mu.Lock()
	defer o.mu.Unlock()
	return string(o.tail)
}

// parseRecord reads a line that a [slog.JSONHandler] wrote. Any other line is a
// message at Debug.
func parseRecord(line string) (level slog.Level, message string, attrs []slog.Attr) {
	var fields map[string]any
	decoder := json.NewDecoder(strings.NewReader(line))
	decoder.UseNumber()
	if !strings.HasPrefix(line, "{") || decoder.Decode(&fields) != nil {
		return slog.LevelDebug, line, nil
	}
	levelName, _ := fields[slog.LevelKey].(string)
	message, ok := fields[slog.MessageKey].(string)
	if !ok || level.UnmarshalText([]byte(levelName)) != nil {
		return slog.LevelDebug, line, nil
	}
	for _, key := range slices.Sorted(maps.Keys(fields)) {
		if key != slog.TimeKey && key != slog.LevelKey && key != slog.MessageKey {
			attrs = append(attrs, slog.Any(key, fields[key]))
		}
	}
	return level, message, attrs
}

// lineWriter passes on each line written to it, up to maxLineBytes of it.
type lineWriter struct {
	emit func(line string)
	line []byte
}

func (w *lineWriter) Write(p []byte) (int, error) {
	for piece := range bytes.Lines(p) {
		piece, ended := bytes.CutSuffix(piece, []byte("\n"))
		w.line = append(w.line, piece[:min(len(piece), maxLineBytes-len(w.line))]...)
		if ended {
			w.flush()
		}
	}
	return len(p), nil
}

func (w *lineWriter) flush() {
	if len(w.line) > 0 {
		w.emit(string(w.line))
		w.line = w.line[:0]
	}
}
