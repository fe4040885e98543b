package main

import (
	"fmt"
	"io"
	"log/slog"
	"strings"
)

type logFlags struct {
	LogLevel  logLevel `default:"info" placeholder:"LEVEL" help:"debug, info (the default), warn or error. With debug, the plugin's own output shows."`
	LogFormat string   `default:"text" enum:"text,json" help:"text or json."`
}

// logger returns a log for a person at a terminal, who needs no timestamps.
func (f logFlags) logger(w io.Writer) *slog.Logger {
	return f.newLogger(w, func(groups []string, a slog.Attr) slog.Attr {
		if a.Key == slog.TimeKey && len(groups) == 0 {
			return slog.Attr{}
		}
		return a
	})
}

// timedLogger returns a log for a command that runs unattended.
func (f logFlags) timedLogger(w io.Writer) *slog.Logger { return f.newLogger(w, nil) }

// progress returns where lines of progress go, given a log that writes to w.
// A JSON log takes them as records, since its reader expects nothing else.
func (f logFlags) progress(log *slog.Logger, w io.Writer) io.Writer {
	if f.LogFormat == "json" {
		return slog.NewLogLogger(log.Handler(), slog.LevelInfo).Writer()
	}
	return w
}

func (f logFlags) newLogger(w io.Writer, replaceInText func([]string, slog.Attr) slog.Attr) *slog.Logger {
	if f.LogFormat == "json" {
		return slog.New(slog.NewJSONHandler(w, &slog.HandlerOptions{Level: slog.Level(f.LogLevel)}))
	}
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{Level: slog.Level(f.LogLevel), ReplaceAttr: replaceInText}))
}

// logLevel also takes Python's names, as vLLM does.
type logLevel slog.Level

func (l *logLevel) UnmarshalText(text []byte) error {
	name := strings.NewReplacer("warning", "warn", "critical", "error").Replace(strings.ToLower(string(text)))
	if (*slog.Level)(l).UnmarshalText([]byte(name)) != nil {
		return fmt.Errorf("expected debug, info, warn or error, but got %q", text)
	}
	return nil
}
