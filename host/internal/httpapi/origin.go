package httpapi

import (
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"strings"
)

// origins lists the web origins whose pages may use the server, in lower case.
// "*" stands for all.
type origins []string

func parseOrigins(texts []string) (origins, error) {
	var all origins
	for _, text := range texts {
		origin := strings.ToLower(strings.TrimSuffix(text, "/"))
		if u, err := url.Parse(origin); origin != "*" && (err != nil || u.Host == "" || origin != u.Scheme+"://"+u.Host || strings.Contains(origin, "*")) {
			return nil, fmt.Errorf(`--allowed-origins has %q, but an origin is a scheme and a host, such as http://localhost:3000, or "*" for all`, text)
		}
		all = append(all, origin)
	}
	return all, nil
}

func (o origins) has(origin string) bool {
	return slices.Contains(o, "*") || slices.Contains(o, strings.ToLower(origin))
}

// grant lets a page from a listed origin read the response. It reports whether the
// request is a browser's preflight, which it has then answered.
func (o origins) grant(x *Exchange) (answered bool) {
	if len(o) == 0 {
		return false
	}
	header, origin := x.w.Header(), x.Request.Header.Get("Origin")
	header.Add("Vary", "Origin")
	if origin == "" || !o.has(origin) {
		return false
	}
	header.Set("Access-Control-Allow-Origin", origin)
	header.Set("Access-Control-Expose-Headers", "X-Request-Id, Retry-After")
	if x.Request.Method != http.MethodOptions || x.Request.Header.Get("Access-Control-Request-Method") == "" {
		return false
	}
	header.Set("Access-Control-Allow-Methods", "GET, POST, DELETE")
	header.Set("Access-Control-Allow-Headers", x.Request.Header.Get("Access-Control-Request-Headers"))
	header.Set("Access-Control-Max-Age", "600")
	x.w.WriteHeader(http.StatusOK)
	return true
}

// check refuses a request that a foreign web page has made a browser send. Only
// browsers send Origin or Sec-Fetch-Site, so other clients always pass.
func (o origins) check(r *http.Request) error {
	origin, site := r.Header.Get("Origin"), r.Header.Get("Sec-Fetch-Site")
	if origin == "" && site == "" || o.has(origin) {
		return nil
	}
	if crossOrigin(r, origin, site) {
		return Errorf(http.StatusForbidden, "", "a page from %q may not use this server. To let it, list its origin in --allowed-origins, or set --api-key",
			Excerpt(origin))
	}
	// A page can point its own name at this machine, and is then of the same origin.
	if onLoopback(r) && !localName(r.Host) && !o.has("http://"+r.Host) && !o.has("https://"+r.Host) {
		return Errorf(http.StatusForbidden, "", "a browser has reached this server's loopback address under the name %q. "+
			"If that is your proxy's, list its origin in --allowed-origins, or set --api-key", Excerpt(r.Host))
	}
	return nil
}

func crossOrigin(r *http.Request, origin, site string) bool {
	switch {
	case site == "same-origin" || site == "none":
		return false
	case origin == "":
		// Following a link is harmless: the page cannot read the answer.
		return r.Method != http.MethodGet && r.Method != http.MethodHead
	case site != "":
		return true
	}
	u, err := url.Parse(origin)
	return err != nil || !strings.EqualFold(u.Host, r.Host)
}

func onLoopback(r *http.Request) bool {
	local, ok := r.Context().Value(http.LocalAddrContextKey).(*net.TCPAddr)
	return ok && local.IP.IsLoopback()
}

// localName reports whether a Host header is one that no outside name server controls.
func localName(host string) bool {
	name := strings.ToLower((&url.URL{Host: host}).Hostname())
	_, err := netip.ParseAddr(name)
	return err == nil || name == "localhost" || strings.HasSuffix(name, ".localhost")
}
