package main

import (
	"errors"
	"fmt"
	"net"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
)

const initHelp = `Write what a secured cluster needs:

  DIR/ca.crt, ca.key   the certificate authority; keep ca.key off the nodes
  DIR/seeds            the founding nodes, for the configs of later ones
  DIR/users/           a client certificate and key for each --user
  DIR/NAME/            one node's /etc/flotilla: config, certificates, systemd unit

HOST is a DNS name or IP address, and NAME defaults to it. Only missing files are
written. So run it again to add a host or a user, or remove a certificate first
to have it renewed.`

func initCommand() *cobra.Command {
	var setup setupDir
	cmd := &cobra.Command{
		Use:   "init [NAME=]HOST...",
		Short: "Write configs and certificates for a list of hosts",
		Long:  initHelp,
		Example: "  flotilla init db1.example.com db2.example.com db3.example.com\n" +
			"  flotilla init n4=10.0.0.4\n" +
			"  flotilla init --user web",
	}
	flags := cmd.Flags()
	flags.StringVar(&setup.dir, "dir", "flotilla-cluster", "`folder` to write to")
	users := flags.StringSlice("user", []string{"root"}, "`names` to issue client certificates to")
	flags.StringSliceVar(&setup.aliases, "san", nil, "more `hosts` that clients dial the nodes by, such as a load balancer")
	clientPort := flags.Uint16("client-port", 2379, "the hosts' client `port`")
	peerPort := flags.Uint16("peer-port", 2380, "the hosts' peer `port`")
	lifetime := flags.Duration("valid-for", 2*365*24*time.Hour, "lifetime of node and user certificates")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) == 0 && !cmd.Flags().Changed("user") {
			return errors.New("expected the hosts, as in: flotilla init db1 db2 db3")
		}
		if *clientPort == 0 || *peerPort == 0 || *clientPort == *peerPort {
			return errors.New("--client-port and --peer-port: expected two different ports above 0")
		}
		if *lifetime <= 0 {
			return errors.New("--valid-for: expected a positive duration")
		}
		hosts, err := parseHosts(args, *clientPort, *peerPort)
		if err != nil {
			return err
		}
		for _, name := range slices.Concat(*users, setup.aliases) {
			if !plainName.MatchString(name) && net.ParseIP(name) == nil {
				return fmt.Errorf("--user and --san: expected %s, got %q", plainNameRule, name)
			}
		}
		setup.out, setup.expires = cmd.OutOrStdout(), time.Now().Add(*lifetime)
		return setup.write(hosts, *users)
	}
	return cmd
}

// plainName matches the names that are safe in a path, in quoted YAML and in a certificate.
var plainName = regexp.MustCompile(`^[A-Za-z0-9_][A-Za-z0-9_.@-]{0,252}$`)

const plainNameRule = "letters, digits and any of _.@-"

// host is one node to set up. The config template reads it.
type host struct {
	Name, Host           string
	ClientPort, PeerPort uint16
	Seeds                []string
}

func parseHosts(args []string, clientPort, peerPort uint16) ([]host, error) {
	var hosts []host
	for _, arg := range args {
		h := host{ClientPort: clientPort, PeerPort: peerPort}
		var named bool
		if h.Name, h.Host, named = strings.Cut(arg, "="); !named {
			h.Name, h.Host = strings.ReplaceAll(arg, ":", "_"), arg
		}
		h.Host = strings.ToLower(h.Host)
		ip := net.ParseIP(h.Host)
		switch {
		case ip.IsUnspecified(), ip == nil && (!plainName.MatchString(h.Host) || strings.Contains(h.Host, "@")):
			return nil, fmt.Errorf("%q: expected a DNS name or IP address with no port (see --client-port and --peer-port)", arg)
		case !plainName.MatchString(h.Name):
			return nil, fmt.Errorf("%q: expected a name of %s", arg, plainNameRule)
		case slices.Contains([]string{caCertFile, caKeyFile, seedsFile, usersDir}, h.Name):
			return nil, fmt.Errorf("%q: init uses that name itself; pick another with NAME=HOST", arg)
		case slices.ContainsFunc(hosts, func(other host) bool { return strings.EqualFold(other.Name, h.Name) || other.Host == h.Host }):
			return nil, fmt.Errorf("%q: expected each name and host once (on one machine, use 127.0.0.1, 127.0.0.2 and so on)", arg)
		}
		hosts = append(hosts, h)
	}
	return hosts, nil
}

// isLocal reports whether the node is one of several on this machine.
func (h host) isLocal() bool { return h.Host == "localhost" || net.ParseIP(h.Host).IsLoopback() }

func (h host) Address(port uint16) string { return net.JoinHostPort(h.Host, strconv.Itoa(int(port))) }

// Listen returns the address to listen on. A remote host uses every interface, since behind NAT none has its public address.
func (h host) Listen(port uint16) string {
	if h.isLocal() {
		return h.Address(port)
	}
	return fmt.Sprintf("0.0.0.0:%d", port)
}

func (h host) DataDir() string {
	if h.isLocal() {
		return "data"
	}
	return "/var/lib/flotilla"
}
