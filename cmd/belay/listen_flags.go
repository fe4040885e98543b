package main

import (
	"cmp"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"os"
	"strconv"
	"strings"
	"syscall"

	"github.com/belay-engine/belay/host/openai"
)

// Python's values for --ssl-cert-reqs.
const (
	certNone = iota
	certOptional
	certRequired
)

const defaultConnections = 5000

// listenFlags say where the server is, and who may use it.
type listenFlags struct {
	Host   string   `default:"127.0.0.1" help:"Address to listen on; 0.0.0.0 is every interface."`
	Port   int      `default:"8000" help:"Port to listen on; 0 takes a free one, and logs it."`
	APIKey []string `name:"api-key" nargs:"+" sep:"none" placeholder:"KEY" help:"Keys of which a request must bear one (default: VLLM_API_KEY, else none)."`

	AllowedOrigins   nameList `placeholder:"JSON" help:"Web origins whose pages may use the server, such as [\"http://localhost:3000\"], or [\"*\"] for all (default: none)."`
	AllowedMethods   nameList `placeholder:"JSON" help:"Methods that those pages may use, such as [\"GET\",\"POST\"] (default: all)."`
	AllowedHeaders   nameList `placeholder:"JSON" help:"Headers that those pages may send besides Content-Type, such as [\"Authorization\"] (default: all)."`
	AllowCredentials bool     `negatable:"" help:"Let those pages send cookies and client certificates."`
	MaxConnections   size     `placeholder:"N" help:"Most open connections, if the limit on open files allows them (default: 5000)."`

	SSLCertfile string `name:"ssl-certfile" placeholder:"FILE" help:"PEM certificate chain; turns TLS on."`
	SSLKeyfile  string `name:"ssl-keyfile" placeholder:"FILE" help:"PEM private key (default: in the certificate's file)."`
	SSLCACerts  string `name:"ssl-ca-certs" placeholder:"FILE" help:"PEM certificates of the authorities that vouch for clients."`
	SSLCertReqs int    `name:"ssl-cert-reqs" default:"0" enum:"0,1,2" help:"A client's certificate is 0: not asked for, 1: checked if given, 2: required."`
}

// access returns the settings of the API that say who may call.
func (f listenFlags) access() openai.Config {
	return openai.Config{
		APIKeys: f.keys(), AllowedOrigins: f.AllowedOrigins.names,
		AllowedMethods: f.AllowedMethods.names, AllowedHeaders: f.AllowedHeaders.names, AllowCredentials: f.AllowCredentials,
	}
}

func (f listenFlags) keys() []string {
	if key := os.Getenv("VLLM_API_KEY"); len(f.APIKey) == 0 && key != "" {
		return []string{key}
	}
	return f.APIKey
}

// isOpen reports whether anybody on a network could use a server at addr.
func (f listenFlags) isOpen(addr *net.TCPAddr) bool {
	return !addr.IP.IsLoopback() && len(f.keys()) == 0 && f.SSLCertReqs != certRequired
}

// listen returns the listener for a server, and its URL.
func (f listenFlags) listen(server *http.Server, log *slog.Logger) (net.Listener, string, error) {
	if f.Port < 0 || f.Port > 65535 {
		return nil, "", fmt.Errorf("--port is %d, but must be from 0 to 65535", f.Port)
	}
	secure, err := f.tlsConfig()
	if err != nil {
		return nil, "", err
	}
	address := net.JoinHostPort(strings.Trim(f.Host, "[]"), strconv.Itoa(f.Port))
	listener, err := net.Listen("tcp", address)
	switch {
	case errors.Is(err, syscall.EADDRINUSE):
		return nil, "", fmt.Errorf("%s is in use; stop the program that has it, or choose another --port", address)
	case err != nil:
		return nil, "", fmt.Errorf("cannot listen at --host %s --port %d: %w", f.Host, f.Port, err)
	}
	listener = openai.LimitConnections(server, listener, connectionLimit(cmp.Or(int(f.MaxConnections), defaultConnections), log))
	if secure != nil {
		return tls.NewListener(listener, secure), "https://" + listener.Addr().String(), nil
	}
	return listener, "http://" + listener.Addr().String(), nil
}

// tlsConfig returns nil if TLS is off.
func (f listenFlags) tlsConfig() (*tls.Config, error) {
	if f.SSLCertfile == "" {
		if f.SSLKeyfile != "" || f.SSLCACerts != "" || f.SSLCertReqs != certNone {
			return nil, errors.New("--ssl-keyfile, --ssl-ca-certs and --ssl-cert-reqs need --ssl-certfile")
		}
		return nil, nil
	}
	certificate, err := tls.LoadX509KeyPair(f.SSLCertfile, cmp.Or(f.SSLKeyfile, f.SSLCertfile))
	if err != nil {
		return nil, fmt.Errorf("cannot load --ssl-certfile and --ssl-keyfile: %w", err)
	}
	cfg := &tls.Config{Certificates: []tls.Certificate{certificate}, MinVersion: tls.VersionTLS12}
	if f.SSLCertReqs == certNone {
		return cfg, nil
	}

	// Go would otherwise trust every authority that the system does.
	if f.SSLCACerts == "" {
		return nil, fmt.Errorf("--ssl-cert-reqs %d needs --ssl-ca-certs", f.SSLCertReqs)
	}
	authorities, err := os.ReadFile(f.SSLCACerts)
	if err != nil {
		return nil, fmt.Errorf("--ssl-ca-certs: %w", err)
	}
	cfg.ClientCAs, cfg.ClientAuth = x509.NewCertPool(), tls.RequireAndVerifyClientCert
	if !cfg.ClientCAs.AppendCertsFromPEM(authorities) {
		return nil, fmt.Errorf("--ssl-ca-certs: %s holds no PEM certificate", f.SSLCACerts)
	}
	if f.SSLCertReqs == certOptional {
		cfg.ClientAuth = tls.VerifyClientCertIfGiven
	}
	return cfg, nil
}
