package main

import (
	"io"
	"log/slog"
)

type logFlags struct {
	LogLevel slog.Level `default:"info" placeholder:"LEVEL" help:"debug, info (the default), warn or error. With debug, the plugin's own output shows."`
}

// logger returns a log for a person at a terminal, who needs no timestamps.
func (f logFlags) logger(w io.Writer) *slog.Logger {
	return slog.New(slog.NewTextHandler(w, &slog.HandlerOptions{
		Level: f.LogLevel,
		ReplaceAttr: func(groups []string, a slog.Attr) slog.Attr {
			if a.Key == slog.TimeKey && len(groups) == 0 {
				return slog.Attr{}
			}
			return a
		},
	}))
}
