// SPDX-License-Identifier: GPL-2.0

//! How a check divides its messages and its paths among its connections.

use crate::connector::Way;
use tandem_protocol::policy::{
    Preference,
    Route::{self, Alternate, Main},
    Spread,
};

/// Makes every connection on the route that `outcome` gives for its number and its preferred route.
/// Returns the preferred routes, and the routes that were found unusable.
fn connect(
    mut spread: Spread<u8>,
    outcome: impl Fn(usize, Route) -> Route,
) -> (Vec<Route>, Vec<Route>) {
    let (mut preferred, mut unusable) = (vec![], vec![]);
    for number in 0..spread.connections() {
        let route = spread.next_preference().route;
        preferred.push(route);
        unusable.extend(spread.connected(outcome(number, route), 1));
    }
    (preferred, unusable)
}

#[test]
fn count_is_the_total_and_no_connection_goes_without() {
    for connections in 1..=64 {
        for count in [1, 2, 63, 64, 65, 1000, u64::MAX] {
            let mut spread = Spread::new(count, connections, false);
            assert_eq!(spread.connections() as u64, count.min(connections as u64));
            let mut shares = vec![];
            while spread.made() < spread.connections() {
                shares.push(spread.next_count());
                spread.connected(Main, 1);
            }
            assert_eq!(shares.iter().sum::<u64>(), count);
            assert!(shares.iter().all(|&it| it != 0 && shares[0] - it <= 1));
        }
    }
}

#[test]
fn an_endless_check_has_all_its_connections_endless() {
    let spread = Spread::<u8>::new(0, 5, false);
    assert_eq!((spread.connections(), spread.next_count()), (5, 0));
}

#[test]
fn connections_take_the_two_routes_in_turn() {
    let both = connect(Spread::new(0, 5, true), |_, route| route);
    assert_eq!(both, (vec![Main, Alternate, Main, Alternate, Main], vec![]));
    let one = connect(Spread::new(0, 3, false), |_, route| route);
    assert_eq!(one, (vec![Main; 3], vec![]));
}

#[test]
fn a_route_that_is_down_is_not_waited_for_again() {
    let found = connect(Spread::new(0, 4, true), |_, _| Main);
    assert_eq!(found, (vec![Main, Alternate, Main, Main], vec![Alternate]));
    let found = connect(Spread::new(0, 4, true), |_, _| Alternate);
    assert_eq!(found, (vec![Main, Main, Alternate, Alternate], vec![Main]));
}

#[test]
fn the_first_connection_may_get_either_route() {
    let by_chance = |number, route| if number == 0 { Alternate } else { route };
    let found = connect(Spread::new(0, 4, true), by_chance);
    assert_eq!(found, (vec![Main, Main, Main, Alternate], vec![]));
}

#[test]
fn the_port_that_has_worked_goes_first_and_no_candidate_is_lost() {
    let all = [
        Way(Main, 1),
        Way(Main, 2),
        Way(Alternate, 1),
        Way(Alternate, 2),
    ];
    let order = |preference: Preference<u8>| {
        let mut ways = all;
        preference.order(&mut ways);
        ways.map(|way| all.iter().position(|it| *it == way).unwrap())
    };
    let mut spread = Spread::new(0, 4, true);
    assert_eq!(order(spread.next_preference()), [0, 1, 2, 3]);
    spread.connected(Main, 1);
    assert_eq!(order(spread.next_preference()), [2, 3, 0, 1]);
    spread.connected(Alternate, 2);
    spread.connected(Main, 1);
    assert_eq!(order(spread.next_preference()), [3, 2, 0, 1]);
}
