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

// CORS says what the pages of allowed origins may send. An empty list, or "*" in one, allows all.
type CORS struct {
	Methods, Headers []string
	// Credentials lets them send cookies and client certificates.
	Credentials bool
}

func (c CORS) validate() error {
	for flag, list := range map[string][]string{"--allowed-methods": c.Methods, "--allowed-headers": c.Headers} {
		if i := slices.IndexFunc(list, func(name string) bool { return name == "" || strings.ContainsAny(name, ", :") }); i >= 0 {
			return fmt.Errorf(`%s has %q, but each entry must be one name, or "*" for all`, flag, list[i])
		}
	}
	return nil
}

func permits(list []string, name string) bool {
	return len(list) == 0 || slices.ContainsFunc(list, func(entry string) bool { return entry == "*" || strings.EqualFold(entry, name) })
}

// checkPreflight fails unless a page may send the method and the list of headers.
func (c CORS) checkPreflight(method, headers string) error {
	if !permits(c.Methods, method) {
		return Errorf(http.StatusBadRequest, "", "the method %q is not in --allowed-methods", Excerpt(method))
	}
	always := []string{"Accept", "Accept-Language", "Content-Language", "Content-Type"}
	for name := range strings.SplitSeq(headers, ",") {
		if name = strings.TrimSpace(name); name != "" && !permits(always, name) && !permits(c.Headers, name) {
			return Errorf(http.StatusBadRequest, "", "the header %q is not in --allowed-headers", Excerpt(name))
		}
	}
	return nil
}

// grant lets a page from a listed origin read the response. It reports whether the
// request is a browser's preflight, which it has then answered or refused.
func (o origins) grant(x *Exchange, cors CORS) (preflight bool, err error) {
	if len(o) == 0 {
		return false, nil
	}
	header, origin := x.w.Header(), x.Request.Header.Get("Origin")
	header.Add("Vary", "Origin")
	if origin == "" || !o.has(origin) {
		return false, nil
	}
	header.Set("Access-Control-Allow-Origin", origin)
	header.Set("Access-Control-Expose-Headers", "X-Request-Id, Retry-After")
	if cors.Credentials {
		header.Set("Access-Control-Allow-Credentials", "true")
	}
	method, headers := x.Request.Header.Get("Access-Control-Request-Method"), x.Request.Header.Get("Access-Control-Request-Headers")
	if x.Request.Method != http.MethodOptions || method == "" {
		return false, nil
	}
	if err := cors.checkPreflight(method, headers); err != nil {
		return true, err
	}
	header.Set("Access-Control-Allow-Methods", method)
	header.Set("Access-Control-Allow-Headers", headers)
	header.Set("Access-Control-Max-Age", "600")
	x.w.WriteHeader(http.StatusOK)
	return true, nil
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
