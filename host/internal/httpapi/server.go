package httpapi

import (
	"cmp"
	"log/slog"
	"net/http"
)

// NewServer returns a server for handler, with the limits on a connection. log may be nil.
func NewServer(handler http.Handler, log *slog.Logger) *http.Server {
	return &http.Server{
		Handler:             handler,
		ReadHeaderTimeout:   headerTimeout,
		ReadTimeout:         readTimeout, // net/http lifts it once the body has been read.
		IdleTimeout:         idleTimeout,
		MaxHeaderBytes:      maxHeaderBytes,
		MaxHeaderValueCount: maxHeaderValues,
		ErrorLog:            slog.NewLogLogger(orDiscard(log).Handler(), slog.LevelWarn),
	}
}

func orDiscard(log *slog.Logger) *slog.Logger {
	return cmp.Or(log, slog.New(slog.DiscardHandler))
}
